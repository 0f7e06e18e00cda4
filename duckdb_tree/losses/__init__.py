"""The losses of gradient boosting, one in each module. Evaluation reports them too."""
