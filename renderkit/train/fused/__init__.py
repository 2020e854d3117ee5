"""Native training steps that need no autograd."""
