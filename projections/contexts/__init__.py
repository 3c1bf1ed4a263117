"""What the model is sent: within a budget, compacted, and explainable afterwards."""
