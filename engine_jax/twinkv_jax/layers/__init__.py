"""The forward pass as pure functions, one file for each kind of layer. Activations are float32."""
