"""Real-time learning behind the interface of scikit-learn."""
