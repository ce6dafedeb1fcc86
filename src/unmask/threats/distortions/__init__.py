"""Adversarial distortions, after Kang, Sun, Hendrycks, Brown and Steinhardt, "Testing robustness against unforeseen
adversaries" (2019). Each is a differentiable generator whose hidden variable an attack optimises."""
