"""Published results for ViT-B/32: the model, its initial weights, the recalls in both directions, and mR.

They are from each project's own page, except CLIP's: zero-shot is from RS5M's, fine-tuned from MPS-CLIP's, and on
three sets from RemoteCLIP's. TriSim's are from third-party notes on its paper, which give only some recalls.
"""

PUBLISHED = {
    "rsicd": [
        ("CLIP, zero-shot", "OpenAI", "5.31 / 14.18 / 23.70", "5.78 / 17.73 / 27.76", "15.74"),
        ("CLIP, fine-tuned", "", "", "", "30.39"),
        ("RRSITR", "OpenAI", "15.86 / 35.50 / 48.54", "12.05 / 34.68 / 50.41", "32.84"),
        ("MPS-CLIP", "LAION-2B", "18.30 / 37.42 / 50.32", "13.28 / 37.04 / 54.73", "35.18"),
        ("RemoteCLIP", "RemoteCLIP", "17.02 / 37.97 / 51.51", "13.71 / 37.11 / 54.25", "35.26"),
        ("TriSim", "RemoteCLIP", "– / – / 53.26", "15.99 / 40.19 / 57.69", "37.55"),
        ("GeoRSCLIP RET-2", "GeoRSCLIP", "21.13 / 41.72 / 55.63", "15.59 / 41.19 / 57.99", "38.87"),
    ],
    "ucm": [
        ("CLIP, fine-tuned on three sets", "", "", "", "55.27"),
        ("RemoteCLIP", "RemoteCLIP", "20.48 / 59.85 / 83.33", "18.67 / 61.52 / 94.29", "56.36"),
    ],
}
