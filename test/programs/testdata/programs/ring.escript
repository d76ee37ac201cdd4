#!/usr/bin/env escript
%% Passes each line from a client round a ring of processes, which all count it, and answers with the sum of their counts.
main(_) ->
    Main = self(),
    Ring = lists:foldl(fun(_, Next) -> spawn_link(fun() -> count(Next, 0) end) end, Main, lists:seq(1, 1000)),
    {ok, Listener} = gen_tcp:listen(5000, [{packet, line}, {active, false}]),
    accept(Listener, Ring).

count(Next, Count) ->
    receive {sum, Sum} -> Next ! {sum, Sum + Count + 1} end,
    count(Next, Count + 1).

accept(Listener, Ring) ->
    {ok, Client} = gen_tcp:accept(Listener),
    answer(Client, Ring),
    accept(Listener, Ring).

answer(Client, Ring) ->
    case gen_tcp:recv(Client, 0) of
        {ok, _} ->
            erlang:send_after(100, Ring, {sum, 0}),
            receive {sum, Sum} -> ok = gen_tcp:send(Client, [integer_to_list(Sum), $\n]) end,
            answer(Client, Ring);
        {error, _} ->
            gen_tcp:close(Client)
    end.
