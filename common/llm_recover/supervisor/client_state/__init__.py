"""What clients have given the serving engine, and the next one must have too.

`sharing.ClientState` holds all three kinds: LoRA `adapters`, `settings` and stored `responses`.
"""
