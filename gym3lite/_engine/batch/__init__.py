"""The only way into the engine: a Batch, in one of several ways of waiting on it."""

from gym3lite._engine.batch.base import Batch
from gym3lite._engine.batch.collector import CollectorBatch, Order
from gym3lite._engine.batch.curriculum import CurriculumBatch
from gym3lite._engine.batch.drop_in import DropInBatch
from gym3lite._engine.batch.evaluation import EvaluationBatch, Plan
from gym3lite._engine.batch.lockstep import LockstepBatch
from gym3lite._engine.batch.pool import PoolBatch
from gym3lite._engine.batch.replay_check import Trails, describe_difference
from gym3lite._engine.batch.simulator import SimulatorBatch
from gym3lite._engine.batch.survey import survey
from gym3lite._engine.building import Description
from gym3lite._engine.collecting import Policy
from gym3lite._engine.info_tables import Table
from gym3lite._engine.pickling import Pickling, dumps
from gym3lite._engine.playlist import Episode, Score
from gym3lite._engine.process_state import Sharing, uses_default_pybullet_world
from gym3lite._engine.setup import Blueprint
from gym3lite._engine.simulation import STEP_PARTS, Job, Played
from gym3lite._process.script import importing

__all__ = [
    "STEP_PARTS",
    "Batch",
    "Blueprint",
    "CollectorBatch",
    "CurriculumBatch",
    "Description",
    "DropInBatch",
    "Episode",
    "EvaluationBatch",
    "Job",
    "LockstepBatch",
    "Order",
    "Pickling",
    "Plan",
    "Played",
    "Policy",
    "PoolBatch",
    "Score",
    "Sharing",
    "SimulatorBatch",
    "Table",
    "Trails",
    "describe_difference",
    "dumps",
    "importing",
    "survey",
    "uses_default_pybullet_world",
]
