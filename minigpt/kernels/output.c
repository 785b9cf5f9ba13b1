// A small model's output layer, its cross-entropy and their gradients, while the logits are in the cache.
// As in attention, each SIMD lane is one token, so the softmax never sums across lanes.
#include <omp.h>

#include "vectors.h"

#define BLOCK 96  // of the vocabulary

// One tile of tokens. `weights` gets e^(logit − peak), [vocab, TILE], less their sum at each target.
// That is the logits' gradient times the sum, so `shared` gets x, [TILE, wide], divided by it.
static void tile(const float *x, const float *table, const idx *targets, float *losses, float *weights,
                 float *shared, float *d_x, idx count, idx vocab, idx dim, idx wide) {
    float x_t[dim * TILE] __attribute__((aligned(64))), d_x_t[dim * TILE] __attribute__((aligned(64)));
    float share[TILE] = {0};
    vec peak[2] = {splat(-INFINITY), splat(-INFINITY)}, sum[2] = {0};
    as_lanes(x_t, x, dim, count, dim, 1);
    memset(d_x_t, 0, sizeof d_x_t);
    for (idx v = 0; v < vocab; v += BLOCK) {
        const idx rows = least(BLOCK, vocab - v);
        product(rows, weights + v * TILE, TILE, table + v * dim, dim, 1, x_t, TILE, dim, 0);
        for (idx r = v; r < v + rows; r++)
            for (int half = 0; half < 2; half++) peak[half] = vmax(AT(weights + r * TILE + half * LANES), peak[half]);
    }
    for (idx i = 0; i < count; i++) losses[i] = peak[i / LANES][i % LANES] - weights[most(0, targets[i]) * TILE + i];
    for (idx end = vocab; end > 0; end -= BLOCK) {  // backwards, since the end is still in the cache
        const idx v = most(0, end - BLOCK);
        for (idx r = v; r < end; r++)
            for (int half = 0; half < 2; half++) {
                float *logit = weights + r * TILE + half * LANES;
                sum[half] += AT(logit) = vexp(AT(logit) - peak[half]);
            }
        if (d_x) product(dim, d_x_t, TILE, table + v * dim, 1, dim, weights + v * TILE, TILE, end - v, 1);
    }
    for (idx i = 0; i < count; i++) {
        const float total = sum[i / LANES][i % LANES];
        losses[i] = targets[i] < 0 ? 0 : losses[i] + logf(total);
        if (targets[i] >= 0) weights[targets[i] * TILE + i] -= total, share[i] = 1 / total;
    }
    if (!d_x) return;
    transpose(d_x, dim, d_x_t, TILE, dim, count, 1);
    memset(shared, 0, TILE * wide * sizeof(float));
    for (idx t = 0; t < count; t++) {
        const float *wanted = table + most(0, targets[t]) * dim, part = share[t], is_scored = targets[t] >= 0;
        float *d_row = d_x + t * dim;
        copy_rows(shared + t * wide, 0, x + t * dim, 0, 1, dim, part);
        ALONG(dim, OUT(d_row, part * IN(d_row) - is_scored * IN(wanted)));
    }
}

// A negative target is ignored. Without d_x there are no gradients. d_table is [vocab, wide], to be added to,
// and `room` holds `tiles` tiles at a time: their weights, and then their rows of x.
void output_loss(const float *x, const float *table, const idx *targets, float *losses, float *d_x,
                 float *d_table, float *room, idx tiles, idx tokens, idx vocab, idx dim, idx wide, idx threads) {
    float *shared = room + tiles * vocab * TILE;
#pragma omp parallel num_threads(threads)
    for (idx first = 0; first < tokens; first += tiles * TILE) {
        const idx used = least(tiles, (tokens - first + TILE - 1) / TILE);
#pragma omp for schedule(dynamic)
        for (idx t = 0; t < used; t++) {
            const idx at = first + t * TILE, place = d_x ? t : omp_get_thread_num();
            tile(x + at * dim, table, targets + at, losses + at, room + place * vocab * TILE, shared + t * TILE * wide,
                 d_x ? d_x + at * dim : NULL, least(TILE, tokens - at), vocab, dim, wide);
        }
#pragma omp for schedule(dynamic, 4)
        for (idx v = 0; v < (d_x ? vocab : 0); v += BLOCK / 2)
            for (idx t = 0; t < used; t++)
                for (idx d = 0; d < wide; d += TILE)
                    product(least(BLOCK / 2, vocab - v), d_table + v * wide + d, wide, room + (t * vocab + v) * TILE,
                            TILE, 1, shared + t * TILE * wide + d, wide, TILE, 1);
    }
}
