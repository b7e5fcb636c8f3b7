-- No sample has its group's mean reward, so Rille can skip none of them.
local count = 0
return function()
  count = count + 1
  return count % 2
end
