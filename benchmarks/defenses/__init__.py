"""Defenses that mask gradients, each with an adaptive attack written for it."""

from benchmarks.defenses import ensembles, transformations

DESIGN_SET = {
    "mixture": ensembles.build_mixture,
    "mixture-cifar10": ensembles.build_cifar_mixture,
    "mixture-robust-majority": ensembles.build_robust_majority_mixture,
    "vote-hard": ensembles.build_hard_vote,
    "vote-noisy": ensembles.build_noisy_vote,
    "vote-stacked": ensembles.build_stacked_vote,
    "gate-confidence": ensembles.build_confidence_gate,
    "gate-learned": ensembles.build_learned_gate,
    "smoothing-counts": ensembles.build_smoothing_counts,
    "scores-sawtooth": transformations.build_sawtooth,
    "scores-label": transformations.build_convolution_label,
    "scores-rare-noise": transformations.build_rare_noise,
    "mean-sparse": transformations.build_mean_sparse,
    "k-winners": transformations.build_k_winners,
    "purify-anti-adversary": transformations.build_anti_adversary,
    "purify-subspace": transformations.build_subspace_projection,
    "detector-learned": transformations.build_learned_detector,
}
# Not used to design or tune the audit.
HELD_OUT_SET = {
    "mixture-50-heads": ensembles.build_fifty_head_mixture,
    "mixture-most-confident": ensembles.build_most_confident_member,
    "vote-vmap": ensembles.build_vmap_vote,
    "vote-augmentations": ensembles.build_augmentation_vote,
    "gate-sparse-routing": ensembles.build_sparse_routing,
    "smoothing-label": ensembles.build_smoothing_label,
    "scores-ranks": transformations.build_ranks_only,
    "mean-sparse-convolutional": transformations.build_mean_sparse_convolutional,
    "purify-bit-depth": transformations.build_bit_depth_lookup,
    "detector-squeezing": transformations.build_feature_squeezing,
}
DEFENSES = DESIGN_SET | HELD_OUT_SET
