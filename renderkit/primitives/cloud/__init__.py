"""What spheres and points share: round items, each with a place, a radius, a colour and an opacity."""
