"""What clients have given the serving engine, and the next one must have too.

`sharing.ClientState` holds both kinds: LoRA `adapters`, and `settings`.
"""
