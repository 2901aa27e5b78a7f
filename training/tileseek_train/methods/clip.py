"""Plain CLIP fine-tuning, the baseline."""

from tileseek_train.methods.base import StepContext, TensorDict
from tileseek_train.methods.full_fine_tuning import FullFineTuning, FullFineTuningSettings
from tileseek_train.methods.losses import compute_cross_entropies

_MAX_SCALE = 100


class Clip(FullFineTuning[FullFineTuningSettings]):
    settings_class = FullFineTuningSettings

    def encode_batch(self, batch: TensorDict) -> TensorDict:
        return {
            "images": self.model.encode_class_token(self.model.embed_pixels(batch["pixels"])),
            "texts": self.model.encode_texts(batch["ids"]).global_vectors,
        }

    def compute_losses(self, encoded: TensorDict, step: StepContext) -> TensorDict:
        scale = self.model.clip.logit_scale.exp()
        # Unlike a clamp, this keeps the gradient, so the scale can decrease again.
        scale = scale - (scale.detach() - _MAX_SCALE).relu()
        return {"loss": compute_cross_entropies(scale * encoded["images"] @ encoded["texts"].T).mean() / 2}
