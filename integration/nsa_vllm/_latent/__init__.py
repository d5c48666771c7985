"""Multi-head latent attention (MLA) in vLLM, and DeepSeek's sparse attention (DSA) over it."""
