"""The SGLang backend. SGLang finds it through an entry point, and nothing here is public."""
