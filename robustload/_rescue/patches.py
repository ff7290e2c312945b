"""Every attribute of another library that rescue replaces, its wrapper, and when it is replaced.

A public name catches the calls that are made through its module. To catch an alias as well, the
table has a name that the reader itself looks up on each call. OpenCV's readers are written in C
and look up nothing, so `aliases.py` finds their aliases.
"""

from robustload._rescue import clipping, imageio, opencv, pillow, torchvision
from robustload._rescue.patching import GUARDING, WATCHING, Patch, function, method

_FOLDER = "torchvision.datasets.folder"
_OPS = "torchvision.io.image:torch.ops.image"

OPENCV = (
    Patch("cv2:imread", function(opencv.imread), WATCHING, GUARDING),
    Patch("cv2:imdecode", function(opencv.imdecode), WATCHING, GUARDING),
)

TABLE = (
    *OPENCV,
    Patch("numpy:fromfile", function(opencv.fromfile), GUARDING),
    # Pillow
    Patch("PIL.Image:Image.convert", method(clipping.convert), WATCHING),
    Patch("PIL.Image:open", pillow.wrap_open, GUARDING),
    Patch("PIL.Image:_decompression_bomb_check", function(pillow.check_size), GUARDING),
    Patch("PIL.ImageFile:ImageFile.load", method(pillow.load), GUARDING),
    Patch("PIL.AvifImagePlugin:AvifImageFile.load", method(pillow.load), GUARDING),
    Patch("PIL.TiffImagePlugin:TiffImageFile.load", method(pillow.load), GUARDING),
    Patch("PIL.WebPImagePlugin:WebPImageFile.load", method(pillow.load), GUARDING),
    # torchvision's folder datasets
    Patch(f"{_FOLDER}:Image", clipping.ScalingPillow, WATCHING),
    Patch(f"{_FOLDER}:DatasetFolder.loader", clipping.loader_property, WATCHING, adds=True),
    # torchvision's readers, which a program may have replaced, and the operators beneath them
    Patch("torchvision.io:read_image", function(torchvision.read_image), GUARDING),
    Patch("torchvision.io:decode_image", function(torchvision.decode_image), GUARDING),
    Patch("torchvision.io:decode_png", function(torchvision.decode_png), GUARDING),
    Patch("torchvision.io:decode_jpeg", function(torchvision.decode_jpeg), GUARDING),
    Patch("torchvision.io:decode_webp", function(torchvision.decode_webp), GUARDING),
    Patch("torchvision.io:decode_gif", function(torchvision.decode_gif), GUARDING),
    Patch(f"{_OPS}.read_file", function(torchvision.read_file), GUARDING),
    Patch(f"{_OPS}.decode_image", function(torchvision.decode_operator), GUARDING),
    Patch(f"{_OPS}.decode_png", function(torchvision.decode_operator), GUARDING),
    Patch(f"{_OPS}.decode_jpeg", function(torchvision.decode_operator), GUARDING),
    Patch(f"{_OPS}.decode_webp", function(torchvision.decode_operator), GUARDING),
    Patch(f"{_OPS}.decode_gif", function(torchvision.decode_gif), GUARDING),
    # imageio, whose `imread` opens a file and then reads it
    Patch("imageio.v2:imopen", function(imageio.imopen_v2), GUARDING),
    Patch("imageio.v3:imopen", function(imageio.imopen_v3), GUARDING),
)
