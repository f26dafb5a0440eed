"""Writes a GGUF file for llama.cpp, and a Modelfile for Ollama. Only `file` imports the gguf package."""
