// Other processes share our cores, and take one for milliseconds at a time. So a run ends when its items are done,
// whichever threads turned up, and a thread that waits lets others have its core.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "core.h"

// Longer than the gap between two steps. A thread that is woken may be put on its waker's core, and stay there.
#define SPIN_NANOSECONDS 4000000
#define YIELD_NANOSECONDS 15000
#define OWN_CACHE_LINE _Alignas(64)

struct member {
    OWN_CACHE_LINE _Atomic uint64_t share;  // Its unclaimed items: the first in the low half, the end in the high.
    struct pool *pool;
    pthread_t thread;
};

struct pool {
    OWN_CACHE_LINE atomic_uint runs_started;
    work_function *work;
    const void *context;
    OWN_CACHE_LINE atomic_uint runs_finished;
    atomic_int unfinished_items;
    OWN_CACHE_LINE atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    int size, started;
    struct member members[];
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void await_change(struct pool *pool, atomic_uint *counter, unsigned seen) {
    for (int64_t end = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < end; sched_yield()) {
        for (int64_t yield_at = nanoseconds() + YIELD_NANOSECONDS; nanoseconds() < yield_at; relax())
            if (*counter != seen) return;
    }
    pthread_mutex_lock(&pool->mutex);
    pool->sleepers++;
    while (*counter == seen) pthread_cond_wait(&pool->changed, &pool->mutex);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->mutex);
}

static void advance(struct pool *pool, atomic_uint *counter) {
    ++*counter;
    if (!pool->sleepers) return;
    pthread_mutex_lock(&pool->mutex);  // A thread that counts as a sleeper is asleep once we get this.
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->changed);
}

// The owner takes from the front, and the others from the back. Returns -1 when the share is empty.
static int claim(struct member *member, bool is_owner) {
    uint64_t share = member->share;
    for (;;) {
        uint32_t first = share, end = share >> 32;
        if (first == end) return -1;
        if (atomic_compare_exchange_weak(&member->share, &share, is_owner ? share + 1 : share - (1ULL << 32)))
            return is_owner ? first : end - 1;
    }
}

// A run can't end while one of its items is claimed, so `work` is read after the claim: a late thread just joins
// whichever run is open.
static void take_part(struct pool *pool, int index) {
    uint64_t mode = float_mode();
    set_float_mode(mode | NO_DENORMALS);  // They are slow, and softmax makes many.
    int done = 0;
    for (int offset = 0; offset < pool->size; offset++) {
        struct member *member = &pool->members[(index + offset) % pool->size];
        for (int item; (item = claim(member, offset == 0)) >= 0; done++) pool->work(pool->context, item);
    }
    set_float_mode(mode);
    if (done && atomic_fetch_sub(&pool->unfinished_items, done) == done) advance(pool, &pool->runs_finished);
}

static void *serve(void *argument) {
    struct member *member = argument;
    struct pool *pool = member->pool;
    for (;;) {
        unsigned seen = pool->runs_started;
        if (pool->closing) return NULL;
        take_part(pool, member - pool->members);
        await_change(pool, &pool->runs_started, seen);
    }
}

void pool_run(struct pool *pool, work_function *work, const void *context, int count) {
    if (!count) return;
    unsigned seen = pool->runs_finished;
    pool->work = work;
    pool->context = context;
    pool->unfinished_items = count;
    for (int64_t index = 0, size = pool->size; index < size; index++) {
        uint64_t first = (count * index + size - 1) / size, end = (count * (index + 1) + size - 1) / size;
        atomic_store_explicit(&pool->members[index].share, end << 32 | first, memory_order_release);
    }
    if (count > 1) advance(pool, &pool->runs_started);
    take_part(pool, 0);
    await_change(pool, &pool->runs_finished, seen);
}

struct pool *pool_create(int threads) {
    size_t bytes = sizeof(struct pool) + threads * sizeof(struct member);
    struct pool *pool = aligned_alloc(_Alignof(struct pool), bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->changed, NULL);
    pool->size = threads;
    for (pool->started = 1; pool->started < threads; pool->started++) {
        struct member *member = &pool->members[pool->started];
        member->pool = pool;
        if (pthread_create(&member->thread, NULL, serve, member)) break;
    }
    if (pool->started == threads) return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(struct pool *pool) {
    pool->closing = true;
    advance(pool, &pool->runs_started);
    for (int index = 1; index < pool->started; index++) pthread_join(pool->members[index].thread, NULL);
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}
