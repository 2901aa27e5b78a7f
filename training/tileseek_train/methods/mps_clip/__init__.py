"""MPS-CLIP: adapters and keyword regions on a frozen backbone. See docs/methods/mps-clip.md."""
