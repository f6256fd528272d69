"""What only a notebook needs: the magics and the widgets."""
