"""The only code that imports other model libraries, and only once a call needs them."""
