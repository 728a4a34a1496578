"""mnn-export."""
