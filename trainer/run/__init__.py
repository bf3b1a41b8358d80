"""From a request to a plan, and from a plan to a Trainer that trains, resumes or is tried out."""
