"""What is known of layers: their activations, their fans, and the libraries' conventions."""
