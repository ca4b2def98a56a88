"""The block store, in which snapshots keep process images and weights.

- `files` has `ArchiveWriter` and `ArchiveReader`, for named streams of bytes.
- `blocks` is the encoding of those bytes.
- `weights` has `save`, which writes a rank's weights as an archive.
"""
