"""Networks by name from timm, torchvision and RobustBench, with their preprocessing."""
