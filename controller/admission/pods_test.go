package admission

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	webhook "sigs.k8s.io/controller-runtime/pkg/webhook/admission"
)

func TestWhatANewPodTellsEvicters(t *testing.T) {
	const annotations, responders = "add /metadata/annotations", "add /spec/evictionResponders"
	for spec, want := range map[string][]string{
		`"runtimeClassName":"other"`:                                                                       nil,
		`"runtimeClassName":"drover","fieldOfTheFuture":1`:                                                 {annotations, responders},
		`"runtimeClassName":"drover","schedulingGroup":{}`:                                                 {annotations},
		`"runtimeClassName":"drover","evictionResponders":[{"name":"drover.dev/migrate","priority":1000}]`: {annotations},
		`"runtimeClassName":"drover","evictionResponders":[{"name":"example.com/own","priority":1000}]`:    {annotations, responders + "/1"},
	} {
		var request webhook.Request
		request.Object.Raw = []byte(`{"metadata":{},"spec":{` + spec + `}}`)
		changes := func(p Pods) (all []string) {
			response := p.Handle(t.Context(), request)
			require.True(t, response.Allowed)
			for _, patch := range response.Patches {
				all = append(all, patch.Operation+" "+patch.Path)
			}
			return all
		}
		assert.ElementsMatch(t, want, changes(Pods{Responds: true}), spec)
		assert.ElementsMatch(t, want[:min(len(want), 1)], changes(Pods{}), spec)
	}
}
