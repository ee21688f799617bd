"""Video-to-video synthesis (Wang et al., 2018): turn a sequence of edge or label maps into a video."""
