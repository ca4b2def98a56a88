"""What a replica is made from, pinned at its first start so that every later engine is the same.

An engine names each input, and gets a path to use in its place. There lie private copies of the
small files, and links to the weights. `pins` has the records, `origins` reads and compares the
originals, `copies` keeps the copies, and `hub` asks the hub.
"""
