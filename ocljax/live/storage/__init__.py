"""What a live model keeps in its folder, and how it is read back."""
