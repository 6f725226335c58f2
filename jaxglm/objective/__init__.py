"""One pass: a sum over row blocks of loss, gradient and, on request, curvature.

Devices, hosts and files change only where the blocks come from and how their sums meet.
"""
