"""LoRA on packed experts. Only `wrapper` imports peft; packed linear layers need nothing."""
