"""The training methods. Each is a module or package that implements `base.Method`."""
