"""Llama, Mistral, Qwen2 and Qwen3 on a CPU, with our own kernels. docs/architecture.md has the map."""
