"""Inference runtimes behind one interface. A session maps tensors to tensors."""
