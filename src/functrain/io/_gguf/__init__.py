"""GGUF is the format of llama.cpp, Ollama and LM Studio."""
