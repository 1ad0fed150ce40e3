// Threads that share numbered items of work.
#pragma once

struct pool;

typedef void work_function(const void *context, int item);

// The caller of pool_run counts as one of the threads. Returns NULL if they can't be started.
struct pool *pool_create(int threads);
void pool_destroy(struct pool *pool);

// Calls work(context, item) for each item below count, and returns when all are done.
// A thread mostly gets consecutive items, so it pays to prefetch for item + 1.
void pool_run(struct pool *pool, work_function *work, const void *context, int count);
