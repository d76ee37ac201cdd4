package nodesetup

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// movePatience bounds an upgrade's wait. A move that is then interrupted is tried again.
const movePatience = 30 * time.Minute

// busyPhases are those in which an agent has work in hand. A stored pod, in Replacing, waits on its disk.
var busyPhases = []v1alpha1.Phase{
	v1alpha1.PhaseParking, v1alpha1.PhaseCopying, v1alpha1.PhaseRestoring, v1alpha1.PhaseHandingOff, v1alpha1.PhaseFinishing, v1alpha1.PhaseUndoing,
}

// awaitMoves waits for the moves that the running agent has in hand now. Those that begin later must not keep
// a node from being upgraded, and neither may an agent that is down.
func (n Node) awaitMoves(ctx context.Context, api client.Client) error {
	if _, err := systemctl(ctx, "is-active", agentUnit); err != nil {
		return nil
	}
	first, err := n.movesUnderWay(ctx, api)
	if len(first) == 0 || err != nil {
		return err
	}
	n.say("Waiting for the moves under way: %s.", strings.Join(slices.Sorted(maps.Values(first)), ", "))
	err = wait.PollUntilContextTimeout(ctx, time.Second, movePatience, false, func(ctx context.Context) (bool, error) {
		if now, err := n.movesUnderWay(ctx, api); err == nil {
			maps.DeleteFunc(first, func(uid types.UID, _ string) bool { return now[uid] == "" })
		}
		return len(first) == 0, nil
	})
	if err != nil {
		n.say("No longer waiting for %s.", strings.Join(slices.Sorted(maps.Values(first)), ", "))
	}
	return ctx.Err()
}

// movesUnderWay returns their names.
func (n Node) movesUnderWay(ctx context.Context, api client.Client) (_ map[types.UID]string, err error) {
	moves := map[types.UID]string{}
	for _, field := range []string{v1alpha1.FieldSourceNode, v1alpha1.FieldTargetNode} {
		var list v1alpha1.PodMigrationList
		err = errors.Join(err, api.List(ctx, &list, client.MatchingFields{field: n.Agent.NodeName}))
		for _, m := range list.Items {
			if (slices.Contains(busyPhases, m.Status.Phase) || m.Status.Retiring()) && !m.Status.LacksName() {
				moves[m.UID] = client.ObjectKeyFromObject(&m).String()
			}
		}
	}
	return moves, err
}
