#include "draw.h"

#include <math.h>

#define STRETCH 64

struct candidate {
    float logit;
    int token;
};

// Finds the best tokens that are possible, best first and the earlier of equals first. Returns how many.
static int find_best(const float *logits, int count, int wanted, struct candidate *best) {
    int found = 0;
    float floor = -INFINITY;
    for (int first = 0; first < count; first += STRETCH) {
        int end = first + STRETCH < count ? first + STRETCH : count;
        int above = 0;
        for (int token = first; token < end; token++) above += logits[token] > floor;
        for (int token = first; above && token < end; token++) {
            if (!(logits[token] > floor)) continue;
            int place = found < wanted ? found++ : wanted - 1;
            for (; place > 0 && best[place - 1].logit < logits[token]; place--) best[place] = best[place - 1];
            best[place] = (struct candidate){logits[token], token};
            if (found == wanted) floor = best[wanted - 1].logit;
        }
    }
    return found;
}

static int keep_top_p(const struct candidate *best, int count, float mass) {
    float total = 0;
    for (int index = 0; index < count; index++) total += expf(best[index].logit - best[0].logit);
    int kept = 1;
    for (float before = 1; kept < count && before / total < mass; kept++)
        before += expf(best[kept].logit - best[0].logit);
    return kept;
}

// As `_uniform` in sampling/draw.py, whose shifts are signed.
static float uniform(int64_t key, int token) {
    uint64_t bits = token * 0x9E3779B97F4A7C15 + key;
    bits = (bits ^ (int64_t)bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (int64_t)bits >> 27) * 0x94D049BB133111EB;
    return fminf(fmaxf(fabsf((float)(int64_t)bits) * 0x1p-63f, 0x1p-63f), 1 - 0x1p-24f);
}

int draw_token(const float *logits, int count, const struct sampling *sampling) {
    struct candidate best[MAX_TOP_K];
    int kept = find_best(logits, count, sampling->top_k, best);
    if (!kept) return 0;
    if (sampling->top_p < 1) kept = keep_top_p(best, kept, sampling->top_p);
    while (kept > 1 && best[kept - 1].logit < best[0].logit + logf(sampling->min_p)) kept--;
    int winner = 0;
    float highest = -INFINITY;
    for (int index = 0; index < kept; index++) {
        float wait = -log1pf(-uniform(sampling->key, best[index].token));
        float score = (best[index].logit - best[0].logit) / sampling->temperature - logf(wait);
        if (score <= highest) continue;
        highest = score;
        winner = index;
    }
    return best[winner].token;
}
