import os

from ultralytics import YOLO, settings

settings.update({name: False for name, value in settings.items() if value is True})
model = YOLO("yolo11n.yaml")
# On a CPU the trainer takes no workers, unless they are set after it has chosen its device.
model.add_callback("on_pretrain_routine_start", lambda trainer: setattr(trainer.args, "workers", 1))
model.train(
    data="data.yaml",
    project=os.getcwd(),
    epochs=2,
    close_mosaic=1,
    imgsz=32,
    batch=4,
    device="cpu",
    pretrained=False,
    amp=False,
    plots=False,
)
