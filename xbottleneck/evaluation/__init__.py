"""Running metrics, intervals, and studies that can be resumed. No method is known here."""
