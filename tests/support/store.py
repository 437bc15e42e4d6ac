class Store(dict):
    """As much of a torch.distributed.Store as ranks on threads need in order to meet."""

    def set(self, key, value):
        self[key] = value.encode()

    def check(self, keys):
        return all(key in self for key in keys)
