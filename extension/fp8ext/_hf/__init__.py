"""Hugging Face folders of safetensors."""
