"""The built-in architectures, one per module. Each builder implements `protocol.Architecture`."""
