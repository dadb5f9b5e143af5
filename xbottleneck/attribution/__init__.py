"""Saliency maps: the methods of Captum, made right for timm, and two controls."""
