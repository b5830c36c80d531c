"""Domain-adaptive object detection."""
