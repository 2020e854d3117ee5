"""What spheres and points share: primitives with a position, a radius, a colour and an opacity."""
