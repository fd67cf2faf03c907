"""Find a loss's normalizer (what it is a mean over), so that gradient accumulation is exact.

Micro-batches and ranks give the large batch's gradient only if each one's loss is weighted by its
own normalizer: samples, unmasked tokens, class weights and so on. Watching a loss only proposes
candidates (`counts`). Comparing its value and gradient on a real batch with those on the batch's
parts (`trials`, `rules`) picks one, so no way of spelling a loss can give a wrong weight. Each
term must follow it too, however small (`terms`). A loss that no weighting reproduces is computed
once on all outputs (`gradient_cache`).

Start reading at `weighted.WeightedTask`.
"""
