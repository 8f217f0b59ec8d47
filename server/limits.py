"""Bounds on a request, each far above what real clients send. docs/api.md lists them."""

MAX_BODY_BYTES = 32 * 2**20  # apart from the data of its images
MAX_BODY_BYTES_WITH_IMAGES = 256 * 2**20
MAX_IMAGES = 1_000
MAX_IMAGE_PIXELS = 8_192**2
MAX_IMAGE_SIDE = 65_535
MAX_REQUEST_PIXELS = 2**30  # of all its images: 500 screenshots of 1920 × 1080, or 129 of 3840 × 2160
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 2**21  # leaves room for a million-token prompt given as ids
MAX_JSON_OBJECTS = 2**18  # each message, content block and part of a schema is one
MAX_MESSAGES = 65_536
MAX_TOOLS = 2_048
MAX_NAME_LENGTH = 256
MAX_SCHEMA_BYTES = 256 * 2**10
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1_024
MAX_LOGIT_BIASES = 4_096
MAX_SALT_LENGTH = 1_024
MAX_CHOICES = 128
MAX_LOGGED_FIELDS = 256
MAX_INTEGER = 2**31 - 1
