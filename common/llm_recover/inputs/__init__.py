"""What a replica is made from, pinned at its first start so that every later engine is the same.

An engine names each input, and gets a path to use in its place. There lie private copies of the
small files, and links to the weights. The records are in `contract.pins`.

- `pinning` has `pin`, `take_files` and `restore`.
- `origins` reads the originals, and tells their `changes`.
- `copies` has `Folder`, which holds the copies, and `kept_files` puts removed ones back.
- `hub` asks the Hugging Face hub.
"""
