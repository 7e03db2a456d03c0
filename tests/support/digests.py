import hashlib


def digest(tensor):
    """Stands for a tensor's exact float32 values, where they are too many to store."""
    return hashlib.sha256(tensor.detach().float().numpy().tobytes()).hexdigest()[:16]
