"""The user's code and objects: how they are called, looked at, copied and put back as they were."""
