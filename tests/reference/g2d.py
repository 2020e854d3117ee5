"""A .g2d decoder in Python's integers and float64, written from docs/g2d-format.md."""

import math
import struct
from collections import defaultdict

import numpy as np


def clamp(value, low, high):
    return min(max(value, low), high)


def log2(value):
    top = value.bit_length() - 1
    f = (value << 12 >> top) - 4096
    return 4096 * top + f + ((f * (4096 - f) >> 12) * 1420 >> 12)


def exp2(x):
    f, shift = x & 4095, (x >> 12) - 12
    return (4096 + f - ((f * (4096 - f) >> 12) * 1405 >> 12)) << max(shift, 0) >> max(-shift, 0)


def round2(x):
    return (exp2(x + 4096) + 1) >> 1


def log8(value):
    return log2(value) >> 4


class Lattice:
    """The steps that follow from an amplitude."""

    def __init__(self, amplitude):
        self.norm = log2(max(sum(value * value for value in amplitude), 1)) // 2
        self.precision = 15 * self.norm >> 4
        self.size = clamp(exp2(13 * 4096 - self.precision), 16, 4096)

    def angles(self, ratio):
        if not (r := ratio * self.size):
            return 1
        eccentricity = log2(exp2(65536 + r) - exp2(65536 - r)) - 65536
        return 2 * clamp(round2(eccentricity + self.precision - 1280), 1, 2048)

    def positions(self, cell, minor, ratio, angle):
        eighths, r = 16384 * angle // self.angles(ratio), ratio * self.size
        tilt = 4096 - abs(eighths % 8192 - 4096)
        short = (tilt**2 >> 12) * min(3 * r // 4, 4096) >> 13
        fine = log2(cell) + self.precision + 2816 - minor * self.size
        along, across = (clamp(round2(log), 1, 64 * cell) for log in (fine - r + short, fine - short))
        return (across, along) if 4096 < eighths < 12288 else (along, across)


class Reader:
    """The range decoder and its adaptive models."""

    def __init__(self, data):
        self.data, self.position = data + bytes(3), 4
        self.range, self.value = 2**32 - 1, int.from_bytes(self.data[:4], "big")
        self.weights, self.seen, self.histogram = defaultdict(lambda: [0] * 8), defaultdict(int), [4] * 64

    def narrow(self, offset, width):
        self.value, self.range = self.value - offset, width
        while self.range < 2**24:
            self.range, self.value = self.range << 8, (self.value << 8 | self.data[self.position]) % 2**32
            self.position += 1

    def bit(self, p):
        bound = (self.range >> 15) * p
        bit = self.value < bound
        self.narrow(*((0, bound) if bit else (bound, self.range - bound)))
        return int(bit)

    def uniform(self, n):
        value = min(self.value // (self.range // n), n - 1)
        self.narrow(value * (self.range // n), self.range // n)
        return value

    def binary(self, model, features, offset=0):
        x, w = [256, *(clamp(one, -2048, 2048) for one in features)], self.weights[model]
        z = clamp((sum((w[k] >> 4) * x[k] for k in range(len(x))) >> 12) + offset, -3072, 3072)
        odds = exp2(24 * 4096 + 16 * z)
        bit = self.bit(p := 32768 * odds // (odds + 2**24))
        g = ((32768 * bit - p) >> 3) * exp2(12 * 4096 - 7 * log2(self.seen[model] + 128) // 16) >> 8
        for k in range(len(x)):
            w[k] = clamp(w[k] + ((x[k] * g + 128) >> 8), -(2**19), 2**19)
        self.seen[model] = min(self.seen[model] + 1, 4095)
        return bit

    def magnitude(self, model, x):
        length = 0
        while length < 20 and self.binary((model, "longer", min(length, 7)), x):
            length += 1
        if length < 2:
            return length
        top = 2 + self.binary((model, "upper", min(length - 2, 7)), x)
        return top << (length - 2) | self.uniform(2 ** (length - 2))

    def size(self, model, last, step, x):
        if not last or self.binary((model, "zero"), x, log8(step) - 3072):
            return 0
        begin, octave = 1, 0
        while (end := max(min((4096 * (octave + 1) + step // 2) // step, last + 1), begin)) <= last:
            within = model, "within", min(octave, 4)
            if end > begin and self.binary(within, x, log8((end - begin) * step) - 3072):
                break
            begin, octave = end, octave + 1
        if end - begin > 1:
            mid = (begin + end) // 2
            upper = self.binary((model, "upper", min(octave, 4)), x, log8(end - mid) - log8(mid - begin))
            begin, end = (mid, end) if upper else (begin, mid)
        return begin + self.uniform(end - begin)

    def angle(self, angles, density, kind):
        if angles == 1:
            return 0
        scale = ((128, 64, 4)[kind] << 18) // sum(self.histogram)
        mass = [density[k] + (self.histogram[k] * scale >> 8) + 1 for k in range(64)]

        def below(index):
            whole, part = divmod(8192 * (2 * index - 1) // angles + 128, 256)
            return 256 * sum(mass[:whole]) + part * mass[whole % 64]

        begin, end, high = 0, angles, below(angles)
        low = high - 256 * sum(mass)
        while end - begin > 1 and 64 * (end - begin) > angles:
            mid = (begin + end) // 2
            if self.bit(clamp(32768 * (high - below(mid)) // (high - low), 16, 32752)):
                begin, low = mid, below(mid)
            else:
                end, high = mid, below(mid)
        angle = begin + self.uniform(end - begin)
        self.histogram[angle_bin(angle, angles)] += angles >= 16
        if sum(self.histogram) == 512:
            self.histogram = [(count + 4) // 2 for count in self.histogram]
        return angle


def angle_bin(angle, angles):
    return (128 * angle + angles) // (2 * angles) % 64


def kernel(kind, center):
    distances = (min((k - center) % 64, (center - k) % 64) for k in range(64))
    taps = [2**24 // ((1024, 184, 24)[kind] + 16 * d * d) for d in distances]
    return np.array(taps) * 2**14 // sum(taps)


def read_amplitude(reader, channels, near, mean, crowd, rank, previous):
    """Returns the amplitude, and the attributes that it gives."""
    a = reader.magnitude(0, [*near[:3], crowd, 256 * (rank > 0), previous, near[4]])
    sign = -1 if a and reader.uniform(2) else 1
    amplitude, own, weak = [sign * a, 0, 0, 0], [0] * 7 + [256], 256 * max(3 - a, 0)
    for k in range(1, channels):
        before = own[2 + k] if k > 1 else 0
        seventh = min(before, 256) * weak // 256 if k > 1 else crowd
        x = [log8(a + 1) - mean[0], weak, 2 * near[3 + k], before, near[1], near[0], seventh]
        own[3 + k] = log8((value := reader.magnitude(k, x)) + 1)
        if value and reader.binary(("sign", k), [4 * near[3] if k == 1 else own[3]]):
            value = -value
        if k == 1:
            own[3] = 256 * clamp(value, -1, 1)
        amplitude[k] = sign * value
    return amplitude, own


def read_slice(data, count, channels, cell, columns, first_row):
    reader, codes, total = Reader(data), [], 128 * np.array([512, 128, 256, 0, 0, 0, 0, 256])
    cells, counts = defaultdict(lambda: np.zeros(8 + 64, np.int64)), defaultdict(int)
    row, column = first_row, 0
    while len(codes) < count:
        above = cells[row - 1, column - 1] + 6 * cells[row - 1, column] + 6 * cells[row - 1, column + 1]
        here = cells[row, column] = (8 * cells[row, column - 1] + above) >> 5
        rank = previous = 0
        while len(codes) < count:
            mean, mass = (total >> 7).tolist(), int(here[7])
            near = ((here[:8] - ((total >> 7) * mass >> 8)) * (65536 // (mass + 64)) >> 8).tolist()
            crowd, beside = log8(mass + 256) - 2304, (counts[row, column - 1], counts[row - 1, column])
            x = [crowd, *near[:3], previous, 128 * beside[0], 128 * beside[1]]
            if not reader.binary(("presence", min(rank, 2)), x):
                break
            amplitude, own = read_amplitude(reader, channels, near, mean, crowd, rank, previous)
            lattice = Lattice(amplitude)
            own[0], last = lattice.norm // 16, 12 * 4096 // lattice.size
            strength, tint = own[0] - mean[0], 2 * min(own[0] - log8(max(abs(amplitude[0]), 1)), 256)
            x = [strength, near[1], near[0], crowd, own[4] + own[5], tint, near[4]]
            own[1] = (minor := reader.size("minor", last, lattice.size, x)) * lattice.size // 16
            x = [strength, own[1] - mean[1], near[2], near[0], crowd, own[4], 256 * (minor == 0)]
            own[2] = (ratio := reader.size("ratio", last - minor, lattice.size, x)) * lattice.size // 16
            kind, angles = (own[2] >= 192) + (own[2] >= 576), lattice.angles(ratio)
            angle = reader.angle(angles, here[8:].tolist(), kind)
            position = [reader.uniform(n) for n in lattice.positions(cell, minor, ratio, angle)]
            codes.append([*amplitude, minor, ratio, angle, column, row, *position])
            total += np.subtract(own, mean)
            if rank < 4:
                counts[row, column] += 1
                here += [*own, *(own[2] * kernel(kind, angle_bin(angle, angles)) >> 8)]
            rank, previous = rank + 1, strength
        row, column = (row, column + 1) if column + 1 < columns else (row + 1, 0)
    assert reader.position == len(reader.data)
    return codes


def read_codes(data):
    """The file's integers, a row for each Gaussian."""
    channels, _, cell, width, height, slice_rows, _, _, profile = struct.unpack_from("<3B3H2fI", data, 5)
    table = 26 + channels * (channels + 2)
    slices = math.ceil(math.ceil(height / cell) / slice_rows)
    start, codes = table + 8 * slices + profile, []
    for index in range(slices):
        count, length = struct.unpack_from("<2I", data, table + 8 * index)
        part = data[start : (start := start + length)]
        codes += read_slice(part, count, channels, cell, math.ceil(width / cell), index * slice_rows)
    return codes


def gaussian(code, cell):
    """A code's x, y, sigmas and angle in radians."""
    lattice, (minor, ratio, angle, column, row, x, y) = Lattice(code[:4]), code[4:]
    nx, ny = lattice.positions(cell, minor, ratio, angle)
    sigmas = (2 ** (steps * lattice.size / 4096 - 1.25) for steps in (minor + ratio, minor))
    center = cell * (column + (x + 0.5) / nx), cell * (row + (y + 0.5) / ny)
    return *center, *sigmas, math.pi * angle / lattice.angles(ratio)


def decode(data):
    """The premultiplied image, `(H, W, C)`."""
    channels, _, cell, width, height, _, step, peak = struct.unpack_from("<3B3H2f", data, 5)
    basis = np.frombuffer(data, np.int8, channels**2, 26).reshape(channels, channels) / 127
    image = np.zeros((height, width, channels)) + np.frombuffer(data, "<f2", channels, 26 + channels**2)
    for code in read_codes(data):
        x, y, major, minor, angle = gaussian(code, cell)
        dx, dy = np.arange(width) + 0.5 - x, np.arange(height)[:, None] + 0.5 - y
        u, v = dx * math.cos(angle) + dy * math.sin(angle), dy * math.cos(angle) - dx * math.sin(angle)
        weight = np.exp(-((u / major) ** 2 + (v / minor) ** 2) / 2)
        value = step / math.sqrt(math.pi * major * minor) * np.array(code[:channels]) @ basis
        image += (weight * (weight >= 1 / 255))[..., None] * value
    image[..., : 3 if channels > 2 else 1] *= peak
    return image
