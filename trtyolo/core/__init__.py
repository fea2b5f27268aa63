"""Plumbing that every other part uses: files, the cache, progress, the GPU driver and letterbox geometry."""
