"""What every method shares: metrics, lists of explanations, report sections and studies."""
